package filters

import (
	"github.com/sendling/sendling/filters/extauthz"
	"github.com/sendling/sendling/filters/http/extproc"
	"github.com/sendling/sendling/internal/extension"
)

func calloutsList() []extension.Extension {
	return []extension.Extension{extauthz.Extension(), extproc.Extension()}
}
