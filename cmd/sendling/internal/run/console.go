package run

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"
)

// console is where we speak to the user.
type console struct{ to io.Writer }

// say writes one line. Part of it may be the command's choice, and so nothing in it may steer a terminal.
func (c *console) say(format string, args ...any) {
	var line strings.Builder
	for _, r := range fmt.Sprintf(format, args...) {
		if unicode.IsPrint(r) {
			line.WriteRune(r)
		} else {
			line.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	_, _ = io.WriteString(c.to, "sendling: "+line.String()+"\n")
}
