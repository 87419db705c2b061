pipewright_folder(PCH base
  SOURCES
    chain.cc cluster.cc cuts.cc estimate.cc expectations.cc fabric.cc first_cuts.cc layout.cc layout_search.cc names.cc
    out_of_memory.cc pins.cc placement.cc plan_message.cc planner.cc prices.cc rank_share.cc saved_plan.cc search.cc
    sketch.cc survey.cc table.cc
  USES proto scheduler)
