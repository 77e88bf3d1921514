"""Each module or package is a suite that defines `CASES`. Its name, without a trailing underscore, names the suite."""
