"""Reads the adapters that PEFT saves: LoRA with all that is saved beside it, and prompt tuning."""

from spanwise.loading.peft.store import AdapterStore as AdapterStore
