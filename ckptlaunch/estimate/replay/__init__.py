"""The forward and backward pass of one unit, replayed on sizes alone.

Which tensors are alive at a peak depends on the order of operations and on Python's scoping, so the
formula is written the way the model code is. A replay takes about a millisecond and imports nothing.

EVERY VARIABLE HERE IS PART OF THE FORMULA. As in torch, a tensor's bytes are released when its last reference
goes. Giving a nested call's result a name, moving lines into a helper, or splitting `a, b = f(a), f(b)` in two
can each change how long a tensor lives, and so the estimate. Where the real code holds something that the
replay has no other use for, `with hold(...)` says so. After any edit, run tests/estimate/test_against_oracle.py,
which compares the replay with the real code.
"""
