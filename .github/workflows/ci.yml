name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # .ci/run installs Debian's packages, and Ubuntu has Chromium only as a snap
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
