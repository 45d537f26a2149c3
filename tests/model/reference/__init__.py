"""What a buffer should do, by the manual: plain lists and loops, with no SQL, counters or indexes.

It sees each request with its reply. Where the manual leaves the worker a choice, as in a shuffle, it checks
that the choice was allowed and then adopts it. It imports nothing from rollq.
"""
