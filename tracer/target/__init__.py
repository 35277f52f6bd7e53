"""What a process holds: libraries, probe sites and struct layouts."""
