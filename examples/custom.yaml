base: fast
mapper: examples.custom:GatedMapper
loss: examples.custom:MarginLoss
