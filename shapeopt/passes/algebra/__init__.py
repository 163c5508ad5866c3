"""Rules that regroup arithmetic. None touches float16, where a regrouped value may overflow."""
