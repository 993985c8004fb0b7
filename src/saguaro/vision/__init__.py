"""Images: from a file to the rows that enter the decoder. The processors and towers are those of transformers."""
