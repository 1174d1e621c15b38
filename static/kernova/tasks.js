watchResponses("#poll", (failed) => (document.getElementById("offline").hidden = !failed));
