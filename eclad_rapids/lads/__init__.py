"""ECLAD's algebra at the layers' own resolution. Arrays in, arrays out.

A layer's LADs are `Uy a Uxᵀ`: its activations `a`, upsampled by one matrix per axis. Every step of
the method is linear or bilinear in them, so none has to build them.

Activations and gradients are lists with one (image, y, x, channel) array per layer. Equation
numbers are those of Posada-Moreno, Surya and Trimpe's ECLAD paper.

A *cell* is a position in a layer's own grid, and a *pixel* is one in the image. Along one axis, a
pixel's *taps* are the cells that it is interpolated from, and the *reach* is how far apart they
can be. An argument named `like` is an array that gives the device and the dtype.
"""
