"""This package turns conversations into the batches that a model trains on.

Read it in this order:

1. `conversation`: a row of the user's data, as typed turns of text and images.
2. `render`: the chat template turns a conversation into tokens, and shows which of them are targets.
3. `example`: those tokens, with the size that each image will have.
4. `example_builder`: it makes an example fit the length budget, without cutting an image or an answer.
5. `batch_sampler`: it chooses the examples of each update, from the seed and the step alone.
6. `collate`: `pack` lays the examples end to end with no padding, and `Batch` holds the result in MLX.

The other modules serve those. None knows a model family: a family subclasses `ImageProcessor` and `VideoProcessor`.

Here a *row* is a line of the user's data, an *index* is a place in a list of examples, and a *slot* is a place in a
batch's stream of tokens. An *image* is whatever fills a placeholder, so a page or a video is one too.
"""
