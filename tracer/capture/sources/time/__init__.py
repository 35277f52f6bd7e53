"""`record --wall` accounts for all of each thread's time."""
