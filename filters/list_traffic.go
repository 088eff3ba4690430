package filters

import (
	"github.com/sendling/sendling/internal/extension"
)

func trafficList() []extension.Extension {
	return []extension.Extension{}
}
