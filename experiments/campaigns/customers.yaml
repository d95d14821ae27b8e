# What the campaigns on existing customers share. Put your own files in place of the simulated tables.
table: simulated:customers
people: simulated:new_customers
id: customer_id
exclude: [outcome_*]     # not known at the time of contact
downsample: 4            # others for each responder, in training
selection: {k: 20}
