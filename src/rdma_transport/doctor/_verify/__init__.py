"""`--verify`: checked transfers over every path that the hardware has."""
