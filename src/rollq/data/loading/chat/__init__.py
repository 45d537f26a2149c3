"""SFT and DPO rows to experiences.

`layouts` and `messages` bring a row into one form, and `dialect` puts that the way a template takes it.
`tracing` proves that everything reached the text, `turns` finds the assistant's part of it, and
`experiences` makes a mask of that over the `tokens`.
"""
