import os

# The frameworks' tests need nothing from the hub, but these download a model.
del os.environ["HF_HUB_OFFLINE"]
