"""What an op's results are like: their sizes, dtypes and order of strides."""
