"""Experiments: dealing tasks as episodes, and keeping the trainer's versions and steps.

A job holds an ordinary slot until its group is whole, and the trainer is an ordinary named consumer. So the
pace, the mix, judges and retention need to know next to nothing of this.
"""
