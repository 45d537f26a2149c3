"""The APIs that agents speak. Each turns a request into a `Chat`, and a `Reply` into its own form."""
