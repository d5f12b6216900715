"""`mmt demo`: the kernel's speed, then a task that only the picture can solve."""
