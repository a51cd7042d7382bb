// Starting the page.

loadDrafts();
takeOverOlderEdits();
setUpViewer();
setUpConcepts();
setUpCases();
setUpReview();
showMerges();

// Paper cannot be unfolded.
addEventListener("beforeprint", () => {
  const folded = document.querySelectorAll("details:not([open], .judge)");
  for (const each of folded) each.open = true;
  addEventListener("afterprint", () => folded.forEach((each) => (each.open = false)), { once: true });
});
