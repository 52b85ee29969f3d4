// Builds the page.

showSummary();
showCurves();
showTime();
setUpSamples();
showSettings();
byId("differences").onchange = byId("setting-search").oninput = showSettings;
