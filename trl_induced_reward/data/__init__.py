"""Files and Hub data sets as `prompt` and `completion`."""
