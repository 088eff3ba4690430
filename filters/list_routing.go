package filters

import (
	"github.com/sendling/sendling/filters/http/cors"
	"github.com/sendling/sendling/filters/http/csrf"
	"github.com/sendling/sendling/internal/extension"
)

func routingList() []extension.Extension {
	return []extension.Extension{cors.Extension(), csrf.Extension()}
}
