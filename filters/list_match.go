package filters

import (
	"github.com/sendling/sendling/filters/http/composite"
	"github.com/sendling/sendling/filters/http/customresponse"
	"github.com/sendling/sendling/internal/extension"
)

func matchList() []extension.Extension {
	return append(composite.Extensions(), customresponse.Extension())
}
