"""What `explain` measures inside the script. The probes only read, draw no random numbers, and join no collective."""
