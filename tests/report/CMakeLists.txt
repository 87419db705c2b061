pipewright_test(report_test PCH test SOURCES picture_test.cc report_test.cc LINKS pipewright_report)
