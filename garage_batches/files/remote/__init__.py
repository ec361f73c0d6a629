"""Files at URLs. `paths` and `File` hand a `Url` over to these modules.

`urls` has the paths, `services` and `web` make the requests, and `ranges` decides which bytes to
ask for, with `cache` behind it.
"""
