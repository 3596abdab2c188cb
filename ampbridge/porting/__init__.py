"""Porting a model to another framework. The entry points are `copying`, `check` and `recorder`.

subjects, weight_files   what weights are copied from and to
carrying                 writing one's tensors to the other, along a pairing
profiles, watching       one forward pass, as a list of calls with summaries that no layout changes
anchors                  the places at which two such passes must agree
repairs, search          finding the pairing under which they do
example                  that, for the inputs that `copy_weights` is given
locating, activations    saying where and why they do not
causes, result           the same for gradients and updates, and the verdict of `check_port`
"""
