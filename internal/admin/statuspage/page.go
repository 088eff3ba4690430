// Package statuspage is the admin port's page for people: one document, and the report that it polls.
package statuspage

import (
	"crypto/sha256"
	_ "embed" // for the page's parts
	"encoding/base64"
	"io"
	"net/http"
	"strings"
)

var (
	//go:embed page.html
	markup string
	//go:embed page.css
	style string
	//go:embed plots.js
	plotScript string
	//go:embed page.js
	pageScript string
)

// Serve writes the page. It is the same for every proxy: all that varies comes from the [Report],
// and its policy leaves the script no way to make markup of that.
func Serve(w http.ResponseWriter) {
	script := plotScript + pageScript
	w.Header().Set("Content-Type", "text/html; charset=UTF-8")
	w.Header().Set("Referrer-Policy", "no-referrer")
	w.Header().Set("Content-Security-Policy", "default-src 'none'; script-src "+digest(script)+"; style-src "+digest(style)+
		"; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"+
		"; require-trusted-types-for 'script'; trusted-types 'none'")
	parts := strings.NewReplacer("<style></style>", "<style>"+style+"</style>",
		`<script type="module"></script>`, `<script type="module">`+script+"</script>")
	_, _ = io.WriteString(w, parts.Replace(markup))
}

// digest hashes text as a browser does, which takes the CRLF of a Windows checkout for LF.
func digest(text string) string {
	sum := sha256.Sum256([]byte(strings.ReplaceAll(text, "\r\n", "\n")))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}
