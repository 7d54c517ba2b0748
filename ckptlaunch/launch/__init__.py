"""Write a plan's folder, check the machine, and start and watch the accelerate process."""
