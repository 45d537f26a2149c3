"""The systems that rollq is compared with. They run in a virtual environment of their own."""
