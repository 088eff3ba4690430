package filters

import (
	"github.com/sendling/sendling/filters/http/oauth2"
	"github.com/sendling/sendling/internal/extension"
)

func loginList() []extension.Extension {
	return []extension.Extension{oauth2.Extension()}
}
