package filters

import (
	"github.com/sendling/sendling/filters/http/geoip"
	"github.com/sendling/sendling/filters/http/healthcheck"
	"github.com/sendling/sendling/internal/extension"
)

func managerList() []extension.Extension {
	return []extension.Extension{geoip.Extension(), healthcheck.Extension()}
}
