"""SFT and DPO rows to experiences.

`layouts` brings a row into one form, with `messages`, `masks` and `images`, and `dialect` puts that the way a
template takes it. `tracing` proves that everything reached the text, `turns` finds the assistant's part of
it, and `experiences` makes a mask of that over the `tokens`, or over those of a vision model's `processor`.
"""
