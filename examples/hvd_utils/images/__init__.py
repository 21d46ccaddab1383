"""Image classification in any framework: folders of images, decoding, loading and saved weights."""
