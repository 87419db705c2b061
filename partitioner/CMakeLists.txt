pipewright_folder(
  SOURCES costs.cc cuts.cc layout.cc names.cc pins.cc placement.cc planner.cc stages.cc table.cc
  USES proto scheduler)
