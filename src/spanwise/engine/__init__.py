"""The step loop, the scheduler and the requests that they serve."""
