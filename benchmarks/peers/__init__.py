"""The other libraries, each in its best idiom."""
