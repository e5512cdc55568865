"""What compiled code is written with: structs, raw memory, system calls, and the compile cache."""
