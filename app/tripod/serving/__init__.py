"""Queues, batching, placement, and the supervision of workers."""
