pipewright_folder(PCH base
  SOURCES
    chain.cc cuts.cc estimate.cc expectations.cc first_cuts.cc layout.cc names.cc pins.cc placement.cc plan_message.cc
    planner.cc rank_share.cc saved_plan.cc search.cc out_of_memory.cc table.cc
  USES proto scheduler)
