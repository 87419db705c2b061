pipewright_folder(PCH base
  SOURCES
    generators.cc list_scheduler.cc markup.cc messages.cc picture.cc picture_svg.cc reductions.cc schedule.cc
    simulator.cc workload.cc)
