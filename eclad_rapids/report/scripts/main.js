// Starting the page.

loadEdits();
setUpViewer();
setUpConcepts();
setUpCases();
setUpReview();
showMerges();

// Paper cannot be unfolded.
addEventListener("beforeprint", () => {
  const folded = document.querySelectorAll("details:not([open])");
  for (const each of folded) each.open = true;
  addEventListener("afterprint", () => folded.forEach((each) => (each.open = false)), { once: true });
});
