"""Data parallelism with DistributedDataParallel and FSDP2."""
