"""Gives Trinity-RFT `storage_type: rollq`. A copy of this file works in any plugin folder."""

from rollq.integrations.trinity.plugin import install

install()
