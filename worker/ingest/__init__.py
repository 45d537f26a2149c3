"""How writes get in: commits that many share, and the streams that hold what was published."""
