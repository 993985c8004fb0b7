"""The families that can see. Their text models are in models/families."""
