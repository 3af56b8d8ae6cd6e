"""The section that says how tools are chosen from a catalogue."""

from callgrove.config.values import Count, CountOrZero, Section, Text

KEYWORDS = "keywords"
"""In the place of an embedding model: rank the tools by the rare words that they share."""
# It is named by commit here, so that a run which never shortlists need not ask the Hub.
DEFAULT_RETRIEVER = (
    "sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
)


class Retriever(Section):
    """These settings say how tools are chosen from a catalogue. See docs/retrieval.md."""

    model: Text = DEFAULT_RETRIEVER
    """What `cg.shortlist` ranks tools with: `keywords`, or a sentence-transformers model, given in
    the same ways as `model`."""
    k: Count = 5
    """With `algorithm=retriever`, the length of the lists on which recall is measured."""
    negatives: CountOrZero = 2
    """With `algorithm=retriever`, the hard negatives that each task adds to its batch."""
