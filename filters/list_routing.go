package filters

import (
	"github.com/sendling/sendling/internal/extension"
)

func routingList() []extension.Extension {
	return []extension.Extension{}
}
