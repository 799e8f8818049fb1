"""The standard workloads, and the hardware ceilings that they are judged against."""
