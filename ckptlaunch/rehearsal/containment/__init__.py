"""Keep a rehearsed script from changing any file. `levels.py` is the way in. Nothing here imports torch."""
